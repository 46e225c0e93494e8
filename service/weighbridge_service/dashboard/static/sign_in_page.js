import { call, setToken } from "./api.js";
import { fill, h } from "./dom.js";
import { problem } from "./widgets.js";

const REFUSED = "The service does not know this token. Ask its operator for one.";

export function signInPage({ root, setTitle }, wasRefused, onSignedIn) {
  const secret = h("input", {
    id: "token",
    type: "password",
    required: true,
    autocomplete: "current-password",
  });
  const remember = h("input", { type: "checkbox" });
  const message = h("div", wasRefused && problem("The service no longer accepts your token."));

  async function signIn(event) {
    event.preventDefault();
    const bearer = secret.value.trim();
    if (!/^[!-~]+$/.test(bearer)) return fill(message, problem(REFUSED));
    try {
      await call("jobs?limit=1", { bearer });
    } catch (error) {
      return fill(message, problem(error.status === 401 ? REFUSED : error.message));
    }
    setToken(bearer, remember.checked);
    onSignedIn();
  }

  setTitle("Sign in");
  fill(
    root,
    h(
      "form.card.sign-in",
      { onsubmit: signIn, oninput: () => fill(message) },
      h("h1", "Sign in"),
      h(
        "p.muted",
        "This service needs one of the tokens in its ",
        h("code", "WEIGHBRIDGE_API_TOKENS"),
        ".",
      ),
      h("div.field", h("label", { for: "token" }, "Token"), secret),
      h("label.check", remember, "Stay signed in on this device"),
      message,
      h("button.primary", "Sign in"),
    ),
  );
  secret.focus();
}
