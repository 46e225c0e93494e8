import { asCurl, call, jobRoute, newKey, poll, READ_ONLY } from "./api.js";
import { fill, h } from "./dom.js";
import { draft, keepDraft } from "./place.js";
import { planView } from "./plan_view.js";
import { disclosure, readAll, SchemaForm } from "./schema_form.js";
import { card, copyButton, empty, notice, problem } from "./widgets.js";

const FIRST_FIELDS = ["source", "adapter", "target", "runtime", "destination"];

export async function newJobPage({ root, signal, query, setTitle }) {
  setTitle("New job");
  await poll(signal, 0, async () => {
    const [openapi, access, earlier] = await Promise.all([
      call("openapi.json"),
      call("access"),
      query.has("from") && call(jobRoute(query.get("from"))),
    ]);
    const initial = draft() ?? earlier.request ?? { source: query.get("source") };
    const form = jobForm(new SchemaForm(openapi), initial, access.may_write);
    fill(root, h("h1", "New job"), !access.may_write && notice(READ_ONLY), form);
    root.querySelector("input").focus();
    return false;
  });
}

function requestFields(form, initial) {
  const parts = Object.entries(form.request.properties).map(([name, schema]) => [
    name,
    form.part(schema, [name], initial[name]),
  ]);
  const named = Object.fromEntries(parts);
  const group = (own) => ({
    node: h(
      "div.fields",
      own.map(([, part]) => part.node),
    ),
    read: () => readAll(own),
  });
  const first = group(FIRST_FIELDS.map((name) => [name, named[name]]));
  const others = group(parts.filter(([name]) => ![...FIRST_FIELDS, "validation"].includes(name)));

  // To a job that only validates, the reference matters as much as the source.
  function placeReference() {
    if (named.target.read()) others.node.prepend(named.reference.node);
    else named.source.node.after(named.reference.node);
  }
  named.target.node.addEventListener("input", placeReference);
  placeReference();
  return {
    node: [
      first.node,
      disclosure("Validation and gates", group([["validation", named.validation]])),
      disclosure("Reference, labels and more", others),
    ],
    read: () => readAll(parts) ?? {},
  };
}

function jobForm(form, initial, mayWrite) {
  const fields = requestFields(form, initial);
  const [plan, messages] = [h("div", { "aria-live": "polite" }), h("div.messages")];
  const review = h("button.primary", "Show the plan");
  let edition = 0; // A plan belongs to the fields as they were when it was asked for.

  function forgetPlan() {
    edition++;
    review.classList.add("primary");
    fill(plan, empty("The plan shows what the job would write, before anything starts."));
  }

  function complain(error) {
    fill(messages, form.showErrors(error).map(problem));
  }

  /** Returns the request, or shows why the fields make none. */
  function read() {
    try {
      return fields.read();
    } catch (error) {
      complain(error);
    }
  }

  function noteEdit({ target }) {
    forgetPlan();
    fill(messages);
    form.clearErrors(target);
    try {
      keepDraft({ target: null, ...fields.read() });
    } catch {
      // A label is half typed. The last draft stands.
    }
  }

  async function showPlan(event) {
    event.preventDefault();
    complain(null);
    const [body, asked] = [read(), ++edition];
    if (!body) return;
    fill(plan, empty("Reading the checkpoint's headers…"));
    try {
      const planned = await call("plans", { method: "POST", body, slow: true });
      if (asked !== edition) return;
      const key = newKey();
      const start = h(
        "button.primary",
        { type: "button", onclick: () => submit(body, key) },
        "Start the job",
      );
      fill(plan, planView(planned), h("div.pager", start));
      review.classList.remove("primary");
      plan.scrollIntoView({ block: "nearest" });
    } catch (error) {
      if (asked !== edition) return;
      forgetPlan();
      complain(error);
    }
  }

  async function submit(body, key) {
    try {
      location.hash = `#/jobs/${(await call("jobs", { method: "POST", body, key })).id}`;
    } catch (error) {
      complain(error);
    }
  }

  forgetPlan();
  const actions = h(
    "div.actions",
    review,
    copyButton("Copy as curl", () => read() && asCurl(read())),
  );
  return h(
    "div.new-job",
    h(
      "form.card.padded",
      { onsubmit: showPlan, oninput: noteEdit },
      h("fieldset.stack.whole", { disabled: !mayWrite }, fields.node, messages, actions),
    ),
    card("Plan", null, plan),
  );
}
