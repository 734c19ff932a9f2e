"""Gives each command on stdin to the Trainer's parser. Prints what it made of it."""

import json
import sys

from transformers import HfArgumentParser, TrainingArguments


def read(case):
    parser, words = HfArgumentParser(TrainingArguments), case["argv"][2:]
    if words[0].endswith(".yaml"):
        return vars(parser.parse_yaml_file(words[0])[0])
    return vars(parser.parse_args_into_dataclasses(words)[0])


print(json.dumps([read(case) for case in json.load(sys.stdin)], default=str))
