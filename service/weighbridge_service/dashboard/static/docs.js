// With no `validatorUrl: null`, Swagger UI would send the document's address to its makers.
SwaggerUIBundle({ url: "openapi.json", dom_id: "#docs", deepLinking: true, validatorUrl: null });
