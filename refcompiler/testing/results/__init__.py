"""What a run leaves behind: reports, summaries and expectations files."""
