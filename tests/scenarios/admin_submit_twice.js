// Posts `form` twice concurrently, and returns whether each response was a redirect.
(form) => {
  const submitForm = async () => {
    const response = await fetch("/", { method: "POST", body: new FormData(form) });
    return response.redirected;
  };
  return Promise.all([submitForm(), submitForm()]);
}
