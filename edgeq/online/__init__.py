"""Acting and learning on the device, within a memory budget, without torch.

`run` steps an environment with an `OnlineAgent`. With a directory, its state has two owners:

- A `LoopSession`, on the control thread: the `PolicySelector` that acts, and the step queue.
- A `LoopThread`, on its own thread: every write to the directory after start-up, and the loading
  of deployed models. A `LearnerThread` adds the `DeviceTrainer` and the `MemoryBudget`.

The session sends the thread one `Job` at a time, and may get a `Reply` with policies back.
"""
