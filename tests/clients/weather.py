"""The tool that every client's round trip uses."""

CITY: dict[str, object] = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER_QUESTION = "How warm is it in Oslo?"
FORECAST = "It is 17 degrees in Oslo."
