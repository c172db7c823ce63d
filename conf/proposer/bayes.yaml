kind: bayes
