"""Running the example in a model card."""

import re


def run_card_example(bundle, case):
    """Returns the example's variables."""
    code = re.search(r"```python\n(.*?)```", (bundle / "docs" / "README.md").read_text(), re.DOTALL)[1]
    code = re.sub(r'"case\.(png|nii\.gz)"', repr(str(case)), code).replace('"models/', f'"{bundle}/models/')
    exec(code, variables := {})
    return variables
