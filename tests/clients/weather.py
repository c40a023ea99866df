"""The tool that every client's round trip uses."""

CITY: dict[str, object] = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
    "additionalProperties": False,
}
WEATHER_QUESTION = "What is the temperature in Oslo?"
FORECAST = "The temperature in Oslo is 17 degrees."
