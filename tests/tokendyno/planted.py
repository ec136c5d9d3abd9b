"""Makes up keys, and plants them at random places in request bodies."""

import string

ALPHANUMERIC = string.ascii_letters + string.digits
PREFIXES = ("sk-", "sk-ant-api03-", "sk-proj-", "hf_", "ghp_", "gsk_", "xai-", "AIzaSy", "nvapi-")
NAMES = (
    *("api_key", "x-api-key", "apiKey", "user_api_key", "Authorization", "aws_secret_access_key"),
    *("azure_ad_token", "authorization_token", "client_secret", "password", "vertex_credentials"),
    *("Ocp-Apim-Subscription-Key", "token"),
)
HOLDERS = ("metadata", "litellm_params", "extra_body", "headers", "provider", "mcp_servers")


class Planter:
    def __init__(self, random):
        self.random, self.planted = random, []

    def plain(self):
        """Make a key that only its place gives away."""
        alphabet = self.random.choice([ALPHANUMERIC, "0123456789abcdef"])
        self.planted.append("7a" + "".join(self.random.choices(alphabet, k=30)))
        return self.planted[-1]

    def shaped(self):
        """Make a key that its shape gives away, wherever it is."""
        key = self.plain()
        others = [f"Bearer {key}", f"eyJhbGciOiJI.{key}.c2ln", f"https://me:{key}@db.example"]
        return self.random.choice([*(prefix + key for prefix in PREFIXES), *others])

    def nested(self):
        name, value = self.random.choice(NAMES), self.plain()
        if self.random.random() < 0.4:
            name, value = "note", f"uses {self.shaped()}."
        fields = {name: value}
        for _ in range(self.random.randrange(3)):
            fields = {self.random.choice(HOLDERS): self.random.choice([fields, [fields]])}
        return fields

    def body(self, **fields):
        """Make a log's record with one key in each of three places."""
        said = self.random.choice([self.shaped, lambda: f'"api_key": "{self.plain()}"'])()
        prompt = f"Why does my program fail with\n{said} as its setting?"
        text = {"messages": [{"role": "user", "content": prompt}]}
        body = {"model": "m"} | ({"prompt": prompt} if fields else text) | fields
        body[self.random.choice(HOLDERS)] = self.nested()
        return {"tenant": self.shaped(), "body": body}

    def found_in(self, data):
        return [key for key in self.planted if key[:12].lower().encode() in data.lower()]
