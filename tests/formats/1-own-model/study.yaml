name: tiny
data: {source: digits}
model: {name: ./net.py:make}
train: {epochs: 10, noise: 0.002, noise_kind: bit-flip}
evaluate: {weight_errors: {bit-flip: [0.01]}, attacks: {pgd: [0.1]}, bits: 4}
pacbayes: {epochs: 1, draws: 2000}
space:
  seed: [0, 1]
  pacbayes.kappa: [0.5, 1]
search: {trials: 3, sampler: grid}
