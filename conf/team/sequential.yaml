members:
  planner:
    role: You are the planner. Outline the steps that would solve the problem.
    hears: [solver]
  critic:
    role: You are the critic. Find what is wrong or missing in the plan, and mend it.
    hears: [planner]
  solver:
    role: 'You are the solver. Follow the plan, and solve the problem. End with a line such as "Answer: 7".'
    hears: [critic]
