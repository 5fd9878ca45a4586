"""`make demo`: a first reload that anyone can run, with a real model on a CPU."""
