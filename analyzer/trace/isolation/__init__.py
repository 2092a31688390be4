"""After an analysis, the model, its inputs and the process are as before. ``sandbox.isolated`` is the way in."""
