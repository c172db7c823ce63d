# Give the expert the larger model. Only the learner decodes.
members:
  expert:
    role: You are the expert. Say how to solve the problem.
    hears: [learner]
  learner:
    role: 'You are the learner. Follow the expert, and solve the problem. End with a line such as "Answer: 7".'
    hears: [expert]
