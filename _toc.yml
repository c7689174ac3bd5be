format: jb-book
root: book/index
