"""How close predicted numbers are to the labels. Every element is a row, unless said otherwise."""
