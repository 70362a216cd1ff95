"""Model files, and the directories of versions that jobs publish."""
