"""The one-shot examples that end the built-in system prompt. Small models follow them more closely than any rule."""

_CALCULATION = """
Example task: A box holds 12 pens. Jo buys 7 boxes and gives away 5 pens. How many pens does Jo have?
Example reply:
```python
bought = 7 * 12
finish(bought - 5)
```"""

_FUNCTION = """
Example task: Write a function double(x) that returns twice x.
Example reply:
```python
def double(x):
    return 2 * x

finish(double)
```"""

_TWO_STEPS = """
Any tools are Python functions in your REPL.
Example task: Which of "pear" and "banana" is the longer word?
Example reply:
```python
print(len("pear"), len("banana"))
```
Output:
4 6
Example reply:
```python
finish("banana")
```"""

_MULTIPLE_CHOICE = """
Example task: Which is a prime number?
A. 21
B. 23
Example reply: 21 is 3 * 7, and 23 has no divisor.
```python
finish("B")
```"""

_SEARCH = """
The tools are Python functions in your REPL.
Example task: In which year did the Eiffel Tower open?
Example reply:
```python
print(search("Eiffel Tower opening"))
```
Output:
[{'id': 4, 'title': 'Eiffel Tower', 'text': 'The tower opened in 1889.'}]
Example reply:
```python
finish("1889")
```"""

_LONG_TEXT = """
The question is about meaning, and the text may not use its words. Always begin by printing a part of the text.
Example task: How many lines name a city?
Example reply:
```python
print(context[:20])
```
Output:
['Flight to Paris', 'Lunch with Sam', 'Hotel in Rome', 'Train to Paris']
Example reply: Paris and Rome are cities.
```python
finish(sum("Paris" in line or "Rome" in line for line in context))
```"""

_CRAFTING = """
The tools are Python functions in your REPL. Nobody will tell you a recipe: begin by calling get_info.
An ingredient that is not in stock must be crafted first, from its own recipe. Finish only once the target is crafted.
get_info gives a dict for each item, whose key "recipes" is empty for a raw material. Raw materials are in stock.
Round an amount up to a multiple of result_count: making more than the task asks for is fine.
Example task: Craft the following items: 1x rope
Example reply:
```python
print(get_info(["rope"])[0]["recipes"])
```
Output:
[{'ingredients': {'twine': 3}, 'result_count': 2}]
Example reply: One run makes 2 rope, which is enough.
```python
print(craft({"twine": 3}, ("rope", 2)))
```
Output:
Error: the inventory lacks {'twine': 3}
Example reply: I need the recipe of twine.
```python
print(get_info(["twine"])[0]["recipes"])
```
Output:
[{'ingredients': {'hemp': 1}, 'result_count': 2}]
Example reply: Two runs make 4 twine.
```python
print(craft({"hemp": 2}, ("twine", 4)))
print(craft({"twine": 3}, ("rope", 2)))
```
Output:
Crafted 4x twine
Crafted 2x rope
Example reply:
```python
finish()
```"""

EXAMPLES = {
    "": _TWO_STEPS,
    "choice": _MULTIPLE_CHOICE,
    "code": _FUNCTION,
    "longdoc": _LONG_TEXT,
    "math": _CALCULATION,
    "qa": _SEARCH,
    "research": _SEARCH,
    "textcraft": _CRAFTING,
}
