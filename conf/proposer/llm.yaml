# R²Orch's: an adapter on the frozen base picks the tasks.
kind: llm
