import pytest

from jaxagents.text.fences import unfenced


@pytest.mark.parametrize(
    "reply",
    [
        "x = 1",
        "```python \nx = 1\n```\nThat sets x.",
        "``` Python\r\nx = 1\r\n```\r\nThat sets x.",
        '```py title="a.py"\nx = 1```',
        "```text\nPlan\n```\nNow:\n```python\nx = 1\n```\n```python\nprint(x)\n```",
        "```\n$ ls\n```\n```python\nx = 1\n```",
        "```bash\nls\n```\n```\nx = 1\n```",
        "Use ```x``` so:\n```\nx = 1\n```",
        "1. Set it:\n   ```python\n   x = 1\n   ```",
        "~~~python\nx = 1\n~~~",
        "Cut off: ```python\nx = 1",
    ],
)
def test_the_python_block_is_the_code(reply):
    assert unfenced(reply).rstrip() == "x = 1"


def test_a_fence_inside_the_code_does_not_end_it():
    assert unfenced("```python\nprint('```')\n```") == "print('```')\n"


def test_arguments_come_from_the_json_block():
    assert unfenced("```python\nf(1)\n```\n```json\n{}\n```", "json") == "{}\n"
