members:
  reflector:
    role: You are the reflector. Say what has to be found out or computed, and check what has been.
    hears: [caller]
  caller:
    role: >-
      You are the tool caller. To run Python, write one cell between <python> and </python>, and you will see its output.
      End with a line such as "Answer: 7".
    hears: [reflector]
    tools: true
