"""The workspace: Milepost's own directory beside a source, with its lock, its journal and its staging area."""
