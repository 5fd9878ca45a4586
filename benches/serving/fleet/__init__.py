"""Whether four engines that share a store hit as often as one engine with a pool of that size."""
