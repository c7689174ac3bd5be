"""SD-LoRA's rivals: methods that learn classes of images in turn, on a frozen transformer."""
