"""The min, opt and max of every tensor, from those of the model's inputs. `derive` is the start."""
