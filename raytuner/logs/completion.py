"""Whether a log says that its training is over. A trainer that falls silent at any other point has hung."""

import re

_CLOSING_MESSAGE = re.compile(
    r"^\W*(?:all )?(?:done|finished)\W*$|(?:training|run) (?:is |has )?(?:done|finished|completed?|ended)\b"
    r"|(?:finished|completed|done|end of) training|exiting program at|train_loss|max_(?:steps|epochs)=\d+` reached",
    re.IGNORECASE | re.MULTILINE,
)
_EPOCH = re.compile(r"epoch\W{0,4}(\d{1,6}) ?(?:/|of) ?(\d{1,6})", re.IGNORECASE)
_CHARS_LOOKED_AT = 2000


class ProgressWatch:
    def __init__(self) -> None:
        self._has_steps = self._has_epochs_left = False
        self._since_last_step: set[str] = set()
        self._between_steps: set[str] = set()
        """Messages that sound like the end, but after which the training went on."""

    def note_step(self) -> None:
        self._between_steps |= self._since_last_step
        self._has_steps, self._since_last_step = True, set()

    def look_at(self, text: str) -> None:
        text = text[-_CHARS_LOOKED_AT:]
        if self._has_steps:
            self._since_last_step.update(message.lower() for message in _CLOSING_MESSAGE.findall(text))
        for epoch, epochs in _EPOCH.findall(text):
            self._has_epochs_left = int(epoch) < int(epochs)

    def says_it_finished(self, is_at_last_step: bool) -> bool:
        """`is_at_last_step` is as in `step 10/10`, which may count only the steps of one epoch."""
        messages = self._since_last_step - self._between_steps
        if self._has_epochs_left:
            # Only words can say that a training ends before its last epoch. A loss may be printed after each.
            return bool(messages - {"train_loss"})
        return is_at_last_step or bool(messages)
