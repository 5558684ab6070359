name: tiny
data: {source: digits}
model: {width: 8, depth: 1}
train: {epochs: 2}
pacbayes: {epochs: 1, draws: 2000}
evaluate:
  weight_errors: {relative: [0.5]}
  attacks: {fgsm: [0.1]}
  draws: 2
space:
  pacbayes.lr: {low: 0.001, high: 0.1, log: true}
search: {trials: 1}
