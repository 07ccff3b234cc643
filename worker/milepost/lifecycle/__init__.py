"""Takes an inventory, carries out a plan, restores and resumes."""
