"""What a fit leaves behind: summaries, predictions, findings, and their files."""
