"""The Python files that lie beside the book's notebooks, as a package.

``notebooks/coto/likeness.py`` is ``adapterbook.notebooks.coto.likeness``, from any working
directory and in every worker. The book in use comes before the one that was installed.
"""

from adapterbook.runs.places import books

__path__ = [str(book / "notebooks") for book in books()]
