members:
  mathematician:
    role: You are the mathematician. Work the problem out with mathematics.
    hears: [summariser]
  programmer:
    role: You are the programmer. Work the problem out as an algorithm.
    hears: [summariser]
  scientist:
    role: You are the scientist. Work the problem out from what is known of the world.
    hears: [summariser]
  summariser:
    role: 'You are the summariser. Weigh what the specialists say, and solve the problem. End with a line such as "Answer: 7".'
    hears: [mathematician, programmer, scientist]
