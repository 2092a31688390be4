"""All that the package takes from torch beyond its public API. A new release of torch can break only this folder."""
