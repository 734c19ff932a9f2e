import pytest

from raytuner.core.secrets import hide_secrets, secrets_in


@pytest.mark.parametrize(
    ("words", "env"),
    [
        (["--hub_token", "s3cr3t-value"], {}),
        (["--wandb-api-key=s3cr3t-value"], {}),
        (["--env=WANDB_API_KEY=s3cr3t-value"], {}),
        (["--env", "A=1,WANDB_API_KEY=s3cr3t-value,B=2"], {}),
        (["logger.password=s3cr3t-value"], {}),
        (["bash", "-c", "HF_TOKEN='s3cr3t-value' python train.py"], {}),
        ([], {"HF_TOKEN": "s3cr3t-value"}),
        ([], {"AWS_SECRET_ACCESS_KEY": "s3cr3t-value"}),
    ],
)
def test_a_secret_is_hidden_wherever_a_log_repeats_it(words, env):
    assert hide_secrets("401 for s3cr3t-value.", secrets_in(["train", *words], env)) == "401 for <hidden>."


def test_the_tokens_of_a_tokenizer_are_no_secrets():
    line = "train --eos_token <|end|> --max_tokens 4096 --tokenizer gpt2 --use_auth_token true --text_key content"
    assert hide_secrets(line, secrets_in(line.split(), {"TOKENIZERS_PARALLELISM": "false"})) == line


def test_a_password_in_an_address_is_hidden():
    assert (
        hide_secrets("cannot reach https://me:pa55word@example.org/x") == "cannot reach https://<hidden>@example.org/x"
    )


@pytest.mark.parametrize(
    ("words", "env"),
    [
        (["--use_wandb", "0a1b2c3d4e5f0a1b2c3d4e5f"], {}),
        (["--header", "Authorization: Bearer 0a1b2c3d4e5f0a1b2c3d4e5f"], {}),
        (["--kwargs", '{"api_key": "0a1b2c3d4e5f0a1b2c3d4e5f", "n": 2}'], {}),
        (["--anything", "0a1b2c3d4e5f0a1b2c3d4e5f"], {"WANDB_API_KEY": "0a1b2c3d4e5f0a1b2c3d4e5f"}),
        ([], {"https_proxy": "http://me:0a1b2c3d4e5f0a1b2c3d4e5f@proxy.invalid:3128"}),
    ],
)
def test_a_secret_is_found_by_its_value(words, env):
    assert secrets_in(["train", *words], env) == ("0a1b2c3d4e5f0a1b2c3d4e5f",)
