"""Text from other programs and users, made safe to print."""


def printable(text: str, longest: int = 200) -> str:
    shown = "".join(letter if letter.isprintable() else "?" for letter in text[:longest])
    return shown if len(text) <= longest else f"{shown[:-3]}..."
