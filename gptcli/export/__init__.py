"""Exporters, which write a model for transformers, PEFT, llama.cpp or Ollama."""
