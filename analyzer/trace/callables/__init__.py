"""A function, a method or a pipeline in a model's place: what it reaches, and a root module that holds that."""
