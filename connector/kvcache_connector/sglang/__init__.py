"""The linker, which joins SGLang's radix cache to the daemon."""
