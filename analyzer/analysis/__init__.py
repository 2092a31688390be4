"""Graph to numbers: costs, their roll-up by module, and memory."""
