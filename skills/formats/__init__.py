"""File formats of skills: Agent Skills directories, SkillRL banks, JSON arrays of cards, and JSONL with history."""
