"""The `gguf` and `gguf-adapter` formats, for llama.cpp and Ollama."""
