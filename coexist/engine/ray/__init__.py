"""The engine "ray". It is imported only when asked for, and runs in the caller, except for `node`.

    placement: which nodes could run the specs      <-- node_info: each node answers for itself
    nodes:     RayNode takes a share of a GPU (shares, usage), and starts that node's actor
    supervisor: RaySupervisor --remote_calls--> node.actor --> node.slots --> a LocalSupervisor on that node

Task calls share one actor on each node: task_actors --> node.task_actor, which holds a node.actor for each call.
Both sides use `messages`, `ray_payloads`, `node_settings` and `endpoints`. `bridges` joins a pipeline's machines.
"""
