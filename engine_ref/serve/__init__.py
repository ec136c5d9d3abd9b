"""The front end handles text, and provides `LLM.generate` and the OpenAI-compatible server.

The server is two processes. `worker` steps the engine; `app` speaks HTTP and never imports torch.
"""
