import { asCurl, call, jobRoute, newKey, poll } from "./api.js";
import { fill, h } from "./dom.js";
import { planView } from "./plan_view.js";
import { disclosure, SchemaForm } from "./schema_form.js";
import { card, copyButton, empty, problem } from "./widgets.js";

const FIRST_FIELDS = ["source", "target", "runtime", "destination"];

export async function newJobPage({ root, signal, query, setTitle }) {
  setTitle("New job");
  await poll(signal, 0, async () => {
    const [openapi, earlier] = await Promise.all([
      call("openapi.json"),
      // Without an earlier job to fetch, this asks for the token before anything is typed.
      call(query.has("from") ? jobRoute(query.get("from")) : "jobs?limit=1"),
    ]);
    const initial = earlier.request ?? { source: query.get("source") };
    fill(root, h("h1", "New job"), jobForm(new SchemaForm(openapi), initial));
    root.querySelector("input").focus();
    return false;
  });
}

function requestFields(form, initial) {
  const { validation, ...properties } = form.request.properties;
  const section = (names) =>
    form.section(Object.fromEntries(names.map((name) => [name, properties[name]])), [], initial);
  const first = section(FIRST_FIELDS);
  const checks = form.part(validation, ["validation"], initial.validation);
  const others = section(Object.keys(properties).filter((name) => !FIRST_FIELDS.includes(name)));
  return {
    node: [
      first.node,
      disclosure("Validation and gates", checks),
      disclosure("Reference, labels and more", others),
    ],
    read: () => ({ ...first.read(), validation: checks.read(), ...others.read() }),
  };
}

function jobForm(form, initial) {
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
    fill(messages, form.showErrors(error?.message).map(problem));
  }

  async function showPlan(event) {
    event.preventDefault();
    const [body, asked] = [fields.read(), ++edition];
    complain(null);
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
    copyButton("Copy as curl", () => asCurl(fields.read())),
  );
  return h(
    "div.new-job",
    h(
      "form.card.padded.stack",
      { onsubmit: showPlan, oninput: forgetPlan },
      fields.node,
      messages,
      actions,
    ),
    card("Plan", null, plan),
  );
}
