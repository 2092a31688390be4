"""What a graph comes to on a named GPU, as pure functions of plain records. Nothing here imports torch."""
