"""Whose work an operator is: the module tree, the calls made in it, and the owners of backward work."""
