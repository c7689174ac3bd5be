"""The rivals that PEFT does not ship."""
