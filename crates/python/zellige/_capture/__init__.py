"""Records what one eager call of a model does, as a graph."""
