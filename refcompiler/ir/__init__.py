"""The graph representation that the stages share, and what they may ask about its nodes."""
