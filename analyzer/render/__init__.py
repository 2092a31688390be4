"""Numbers to rows, and rows to text, files and pages. Plain data comes in; nothing here imports torch."""
