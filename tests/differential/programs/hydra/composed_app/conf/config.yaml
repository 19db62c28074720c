rate: 0.1
steps: 2
job: ${hydra:job.name}
data: ${hydra:runtime.cwd}/data
schedule:
  _target_: schedules.Decay
  rate: ${rate}
