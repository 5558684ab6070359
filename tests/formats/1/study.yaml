name: tiny
data: {source: digits}
model: {width: 8, depth: 1}
train: {epochs: 10}
code: {kind: hadamard, length: 16}
pacbayes: {epochs: 1, draws: 2000}
space:
  pacbayes.kappa: [0.5, 1]
search: {trials: 1, sampler: grid}
