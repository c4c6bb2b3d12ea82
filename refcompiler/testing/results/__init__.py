"""What a run leaves behind: reports, scores, causes, summaries and expectations files."""
