from raytuner.frameworks import Constraint, Framework, LogStyle


class Released(Framework):
    axes = {"dp_degree": "auto", "micro_batch_size": "auto"}
    log_style = LogStyle("tokens/s")

    def constraints(self, call):
        yield Constraint("small", "it takes no more than 4", lambda c: c.micro_batch_size <= 4)

    def configure(self, call, layout):
        call.set("--batch-size", layout.micro_batch_size)

    def shorten(self, call, layout):
        call.set("--steps", call.trial_steps)
