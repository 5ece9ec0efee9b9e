"""What each rank does. `recipe.py` shows it in order."""
